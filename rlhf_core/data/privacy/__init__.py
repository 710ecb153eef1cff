"""Keeping people's details out of what is stored: finding them, replacing them, and erasing one user."""
