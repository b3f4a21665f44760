"""Chats: from a record's messages to the template's text and the characters of it that are trained."""
