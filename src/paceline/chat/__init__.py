"""Conversations and replies in a form that belongs to no API, and each family's way of writing calls and thinking."""
