"""Jobs made of several API calls."""
