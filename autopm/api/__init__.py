"""The functions and classes that users call. `autopm/__init__.py` exports them."""
