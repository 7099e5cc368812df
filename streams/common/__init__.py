"""Settings, interfaces and asyncio helpers."""
