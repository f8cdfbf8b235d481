"""What a run can do with its two sides: gate, trace or search."""
