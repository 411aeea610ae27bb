"""Discrete choices made from rounded scores: watching them, making another side's, and telling ties from faults."""
