"""What `jostle train` and `jostle tart` share: settings, data, scoring and the table."""
