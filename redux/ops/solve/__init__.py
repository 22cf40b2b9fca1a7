"""Linear systems whose matrix is a formula."""
