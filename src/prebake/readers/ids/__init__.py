"""Binary files of ready token ids: Megatron's indexed datasets, and NumPy's .npy arrays."""
