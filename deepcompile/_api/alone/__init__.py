"""The backend without prepare(). Only this folder searches the heap."""
