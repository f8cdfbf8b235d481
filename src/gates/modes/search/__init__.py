"""`mode=search`: the smallest mix of formats that passes a gate. Importing this loads no torch."""
