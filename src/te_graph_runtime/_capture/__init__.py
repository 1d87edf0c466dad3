"""Warm modules up, capture their passes and return records. Nothing here replays."""
