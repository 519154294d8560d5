"""Layers that hand out fractions of a card: HAMi, Volcano vGPU, KAI and Run:ai."""
