"""`autopm demo`: a cosmological simulation written for one device, run on many."""
