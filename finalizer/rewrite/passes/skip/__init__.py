"""Work that a request makes needless: that on its padding, and on its repeated rows."""
