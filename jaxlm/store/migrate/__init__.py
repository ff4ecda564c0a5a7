"""The one door for stored data: whatever any release wrote comes out in today's form.

`records` reads the JSON, `streams` the position in the data, and `arrays` the names of a
checkpoint's arrays. No code outside this package tells one format from another.
"""
