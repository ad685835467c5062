"""Every result that the verdict rests on. Each knows which search explains it, should it differ."""
