"""The core's contact with torch: its private APIs and workarounds, and building and loading the C++."""
