"""The logs that coding agents write. Each client's module has the same four names.

- `CLIENT` is its name.
- `claims(records)` says whether it wrote them.
- `request(records)` is the whole conversation, last reply included, without the client's own compactions.
- `spoken(records)` pairs each record with the part of it that should be found again in that request. It
  may leave out only what the module knows that no request held. A record that the module does not know is
  given whole, so that its text is missed and the user is told.
"""
