"""The public losses: their meaning, validation and reduction."""
