"""Does a model use a syntactic feature to generalize?"""
