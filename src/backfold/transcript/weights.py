"""The costs that `counting.estimate` adds up, in hundredths of a token.

They were fitted to o200k_base by bounded least squares, starting from how often a token begins between two
classes of bytes. The text was source code, documentation, shell output, translations in 17 languages, ten
agent transcripts, and 42 made-up kinds of program output. The weights for Han, emoji and symbols were set,
not fitted. That text is not distributed, so `benchmarks/fit_weights.py` repeats the method but not this
table. A refit comes about as close to the tokenizer, though single weights can differ widely.

There is no vocabulary, so a rare word costs what a common one does. German, Italian and Ukrainian come out
about a tenth low, a list that repeats an unusual path a fifth, and random letters lower still.
"""

import string
from types import MappingProxyType

# Bytes fall in sixteen classes, so that a pair of classes fits in one byte. The first match counts.
_MEMBERS = (
    "aeiouy",
    "cdfghlmnprstx",
    "bjkqvwz",  # Rare letters tell random text from words.
    string.ascii_uppercase,
    string.digits,
    " ",
    "\t",
    "\r\n",
    "._",
    "/",
    "-=*#~^+",
    "\\",
    "\"'`,:;",
    "()[]{}<>!?$%&@|",
    "".join(map(chr, range(0x80))),  # what is left of ASCII: control characters
    "".join(map(chr, range(0x80, 0x100))),
)
CLASSES = bytes(next(i for i, members in enumerate(_MEMBERS) if chr(byte) in members) for byte in range(256))

# A cell is the cost of a byte of the column's class after a byte of the row's class. It is roughly the
# chance, in percent, that a token starts there.
# fmt: off
PAIRS = bytes((
  # vow  con  rar  cap  dig  spc  tab   nl  dot   sl  rul  bsl  stp  brk  ctl  wid
     10,   0,   3,  84,  88,  92,  80, 100,  69, 137,  88, 111,  74,  68, 102,  23,  # vowel
      8,  10,  34,  71, 102,  65,  63, 100,  64,  94,  73,  68,  80,  67, 109,   0,  # consonant
     21,  66, 142, 152, 100,  93,  95,  80,  93,  96,  75,  96,  93, 107, 101,   0,  # rare
      6,  19, 104,  25, 138,  37,  75,  62,  34,  69, 116, 109,  73, 112, 104,   0,  # capital
    106, 104, 113, 151,   0,  87,  94, 100,  88, 102, 109,  85,  89,  75, 100,   0,  # digit
      0,   0,   0,   0, 133,   1, 104,   0,  42,   0,  36,   3,   0,  35, 103,   0,  # space
     32,  59,   7,  36, 115,   0,  11,   0, 103,  89, 121, 100, 122, 126, 100,   0,  # tab
     97,  50,  96,  75,  84,  37,  48,   6,  98,  55,  72, 114,  72,  93, 104,  69,  # newline
     31,  26,   0,   0, 121,  61,  99,  58,   9,  39,  27,  13,  43,  59, 100,   1,  # dot
     12,  28,  26,  47, 113,  86, 104,  43,  57,   2,  65,  32,  62,  62, 100,   0,  # slash
     67,  57,  69,  77,  78,  64,  85,  73,  89,  35,   6,  40,  41,  53, 100,   5,  # rule
     15,  58,  82,  67, 106,  98, 100,  24,  88,  18,  94,  18,  33,  79, 100,   0,  # backslash
     82,  69,  54,  78,  98,  91,  94,  62,  62,  52,  61,  67,  16,  75, 100,  19,  # stop
     84,  86,  40,  83,  70,  56,  90,  28,  58,  43,  62,  37,   8,  14, 101,   8,  # bracket
    100, 100, 100, 101, 100, 100, 100, 100, 100, 100, 100, 100, 100, 122, 100,   3,  # control
      0,   0,  75, 102, 101,  16,  91, 100,  80,  97, 100,  96, 112, 101, 103,   0,  # wide
))
# fmt: on

# These are runs of pairs. A pair's two hex digits are its classes, so 0x44 is a digit after a digit.
DIGIT_RUN = b"\x44" * 3  # A token holds at most three digits.
DIGIT_RUN_COST = 100
CAPITAL_RUN = b"\x33" * 11  # So many capitals are seldom a word.
CAPITAL_RUN_COST = 298

# Indentation and padding are one token, whatever their length. `SPACING` turns all but white space into "x".
SPACING = bytes(byte if chr(byte) in " \t\r\n" else ord("x") for byte in range(256))
PADDING = b"  x"
PADDING_COST = 105

# A character beyond ASCII costs by its first byte in UTF-8. Each row gives the byte at which a range starts.
SCRIPT_RANGES = (
    (0x00, 0),
    (0xC2, 86),  # Latin-1
    (0xC4, 121),  # other Latin
    (0xCE, 36),  # Greek
    (0xD0, 27),  # Cyrillic
    (0xD5, 33),  # Armenian, Hebrew, Arabic
    (0xE0, 36),  # Indic, Thai
    (0xE1, 30),  # Georgian, Ethiopic, Vietnamese
    (0xE2, 220),  # symbols, which are mostly spelled out in bytes
    (0xE3, 61),  # kana, CJK punctuation
    (0xE4, 78),  # Han
    (0xEA, 62),  # Hangul
    (0xEE, 250),  # private use, such as icon fonts
    (0xEF, 73),  # full-width forms, the replacement character
    (0xF0, 250),  # emoji
)
SCRIPTS = bytes(next(cost for first, cost in reversed(SCRIPT_RANGES) if byte >= first) for byte in range(256))

# Common symbols cost less than the others. They are known by their first two bytes.
SYMBOL_DISCOUNTS = MappingProxyType(
    {
        b"\xe2\x80": 130,  # punctuation
        b"\xe2\x86": 130,  # arrows
        b"\xe2\x94": 90,  # boxes
        b"\xe2\x95": 90,  # more boxes
        b"\xe2\x96": 90,  # bars
    }
)
# Long lines of these characters have tokens of their own, so each two in a row get a further discount.
LINE_CHARACTERS = "─━═█"
LINE_DISCOUNT = 235
