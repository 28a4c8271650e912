"""Optional features. A plain pick uses none of them."""
