"""Measured bandwidth between nodes, from the output of nccl-tests."""
