"""Reports, one file a format. Each is made from results alone, and none needs torch."""
