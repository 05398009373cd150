"""Three modules that need NumPy and scikit-learn."""
