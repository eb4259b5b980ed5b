"""Does the model put the parts together, and where?"""
