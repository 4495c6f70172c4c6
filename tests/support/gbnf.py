"""Random texts of a GBNF grammar."""

import re

TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|[\w-]+|\{\d+,?\d*\}|[()|?*+]')
CHAR = re.compile(r"\\x..|\\u....|\\U........|\\.|.", re.DOTALL)
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
COUNTS = {"?": (0, 1), "*": (0, 3), "+": (1, 3)}
MAX_DEPTH = 4  # jsonschema can take exponential time in it


def _char(spelled):
    if len(spelled) <= 2:
        return ESCAPES.get(spelled[1], spelled[1]) if len(spelled) == 2 else spelled
    return chr(int(spelled[2:], 16))


def _ranges(inside):
    ranges, chars = [], CHAR.findall(inside)
    assert chars[0] != "^", "a negated class would let broken UTF-8 through"
    while chars:
        first = last = ord(_char(chars.pop(0)))
        if len(chars) > 1 and chars[0] == "-":
            last, chars = ord(_char(chars[1])), chars[2:]
        ranges.append((first, last))
    return tuple(ranges)


class Grammar:
    """A rule is a list of options, and each of those a list of texts, classes and rules' numbers."""

    def __init__(self, source):
        self._numbers, self._rules = {}, []
        for line in source.split("\n"):
            if line:
                name, body = line.split(" ::= ", 1)
                number = self._number(name)
                self._rules[number] = self._options(iter(TOKEN.findall(body)))
        self._endings = self._shortest_ways_out()

    def _number(self, name):
        if name not in self._numbers:
            self._numbers[name] = self._add(None)
        return self._numbers[name]

    def _add(self, options):
        self._rules.append(options)
        return len(self._rules) - 1

    def _options(self, tokens):
        options = [[]]
        for token in tokens:
            if token == ")":
                break
            if token == "|":
                options.append([])
            elif token == "(":
                options[-1].append(self._add(self._options(tokens)))
            elif token[0] in "?*+{":
                counts = COUNTS.get(token) or [int(each) for each in re.findall(r"\d+", token)]
                item = options[-1].pop()
                options[-1].append(self._add([[item] * count for count in sorted(set(counts))]))
            elif token[0] == '"':
                options[-1].append("".join(map(_char, CHAR.findall(token[1:-1]))))
            else:
                options[-1].append(_ranges(token[1:-1]) if token[0] == "[" else self._number(token))
        return options

    def _shortest_ways_out(self):
        """For each rule, an option that leads to an end."""
        users, n_open, ready = [[] for _ in self._rules], {}, []
        for number, options in enumerate(self._rules):
            for index, option in enumerate(options):
                needed = {item for item in option if isinstance(item, int)}
                n_open[number, index] = len(needed)
                for item in needed:
                    users[item].append((number, index))
                if not needed:
                    ready.append((number, index))
        endings = {}
        for number, index in ready:
            if number not in endings:
                endings[number] = self._rules[number][index]
                for user in users[number]:
                    n_open[user] -= 1
                    if not n_open[user]:
                        ready.append(user)
        assert len(endings) == len(self._rules), "the grammar has a dead end"
        return endings

    def sample(self, rng):
        """It favours the ends of each class, where the faults are."""
        parts, stack = [], [self._numbers["root"]]
        n_free_choices, depth = rng.choice([30, 300, 1000]), 0
        while stack:
            item = stack.pop()
            if isinstance(item, str):
                parts.append(item)
                depth += (item in ("{", "[")) - (item in ("}", "]"))
            elif isinstance(item, tuple):
                first, last = rng.choice(item)
                parts.append(chr(rng.choice([first, last, rng.randint(first, last)])))
            else:
                n_free_choices -= 1
                is_free = n_free_choices > 0 and depth <= MAX_DEPTH
                stack += reversed(rng.choice(self._rules[item]) if is_free else self._endings[item])
        return "".join(parts)
