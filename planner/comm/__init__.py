"""What devices send to each other for reshards, moves and halos, and the one model of what that costs."""
