"""Judging a candidate whose discrete choices fell otherwise than eager's."""
