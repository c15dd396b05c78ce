"""Position schemes, and how tokens get their positions."""
