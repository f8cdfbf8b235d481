"""What the tests share: tiny checkpoints, stand-in servers, planted faults and independent references."""
