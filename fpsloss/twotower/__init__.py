"""The reference two-tower trainer: data, towers, training, search and evaluation."""
