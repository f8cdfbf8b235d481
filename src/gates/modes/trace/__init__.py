"""Runs two sides op by op, and says where and why they part."""
