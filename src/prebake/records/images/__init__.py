"""Images in chats: reading their files, and giving them their tokens. image_layouts.py finds them in a record."""
