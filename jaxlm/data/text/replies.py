"""Where in a chat's text the replies are.

Few templates mark their replies. So a reply is the text that rendering it adds to its prompt.
"""

import contextlib
import itertools
import re
from collections.abc import Callable

from jaxlm.data.read.chats import THOUGHTS, Chat, Turn
from jaxlm.data.text.chat_format import CURE, MARK, QUESTION, ChatFormat
from jaxlm.errors import UserError, require

Pieces = list[str]  # a text, cut so that every second piece is a reply with the token that ends it
FEW_REPLIES = 8  # up to this many, it is quickest to render the whole history for each


class Replies:
    def __init__(self, form: ChatFormat, fits: Callable[[str], bool]) -> None:
        """`fits` says whether a prompt leaves room in a row for a reply."""
        self._form, self._fits = form, fits
        tag = re.search(r"</?((?:\w+:)?(?:think|thinking|thought))>", form.template)
        self._knows_thoughts = tag is not None
        name = tag[1] if tag else "think"
        self._open, self._close = f"<{name}>", f"</{name}>"
        self._opening = re.compile(rf"(<{name}>\s*(</{name}>)?|</{name}>)\s*$")  # of a prompt
        self._empty_block = re.compile(rf"^\s*(<{name}>)?\s*</{name}>\s*")

    def texts(self, chat: Chat, where: str) -> list[Pieces]:
        """One text with every reply. Or several, if the template rewrites earlier turns."""
        form = self._form
        chat = form.fitted(form.escaped(chat.with_turns(*map(self._unended, chat.turns))), where)
        targets = [i for i, turn in enumerate(chat.turns) if turn.is_target]
        if not targets:
            return []
        chat = form.shown(chat.with_turns(*chat.turns[: targets[-1] + 1]), where)
        if len(targets) > FEW_REPLIES:
            with contextlib.suppress(UserError):  # the long way then names the right turn
                if pieces := self._from_excerpts(chat, targets, where):
                    return [pieces]
        return self._texts(chat, targets, where)

    def _texts(self, chat: Chat, targets: list[int], where: str) -> list[Pieces]:
        texts: list[Pieces] = []
        text = ""
        for i in targets:
            prompt = self._form.ask(chat.with_turns(*chat.turns[:i]), where)
            reply = self._reply(prompt, chat.with_turns(*chat.turns[: i + 1]), f"{where}, turn {i + 1}")
            if texts and prompt.startswith(text):
                texts[-1] += [prompt.removeprefix(text), reply]
            else:
                texts.append([prompt, reply])
            text = prompt + reply
            # After a question the history is at its shortest, so no later prompt can fit.
            if i != targets[-1] and chat.turns[i - 1].role == "user" and not self._fits(prompt):
                break
        return texts

    def _from_excerpts(self, chat: Chat, targets: list[int], where: str) -> Pieces | None:
        """In linear time: each reply is rendered after only the chat's start and the reply before.

        None unless that adds up to the text of the whole chat.
        """
        start = tuple(itertools.takewhile(lambda turn: turn.role != "assistant", chat.turns))
        (pieces,) = self._texts(chat, targets[:1], where)
        for last, i in itertools.pairwise(targets):
            excerpt = chat.with_turns(*start, *chat.turns[last : i + 1])
            found = self._texts(excerpt, [len(start), len(excerpt.turns) - 1], where)
            if len(found[0]) != 4:
                return None
            pieces += found[0][2:]
        (whole,) = self._texts(chat, targets[-1:], where)
        return pieces if "".join(pieces) == "".join(whole) else None

    def _reply(self, prompt: str, chat: Chat, where: str) -> str:
        """What the model would write after the prompt, if the last turn were its own."""
        form = self._form
        thoughts, turn = self._hidden_thoughts(chat, where)
        whole = form.render(chat.with_turns(*chat.turns[:-1], turn), False, where)
        header = self._opening.sub("", prompt)
        if not whole.startswith(header):  # some templates move the system turn to the last question
            prompt = form.ask(chat.with_turns(QUESTION), where)
            whole = form.render(chat.with_turns(QUESTION, turn), False, where)
            header = self._opening.sub("", prompt)
        whole = whole.removesuffix(form.after_turn)
        last_tokens = tuple(form.tokenizer.added_pattern.findall(whole[-100:]))
        require(
            whole.startswith(header) and whole.endswith(last_tokens),
            f"{where}: the chat template's prompt is not the start of the text that it writes "
            f"with the reply, so the reply cannot be told apart. {CURE}",
        )
        if whole.startswith(prompt) and not thoughts:
            return whole.removeprefix(prompt)
        reply = thoughts + self._empty_block.sub("", whole.removeprefix(header))
        return self._after(prompt.removeprefix(header), reply, where)

    def _after(self, opening: str, reply: str, where: str) -> str:
        """The reply as it goes on from a prompt that opens a think block, or closes one."""
        has_thoughts = self._close in reply
        if self._close in opening:
            problem = "has thoughts, but the chat template's prompt turns thinking off"
            require(not has_thoughts, f"{where} {problem}. Set its option in a chat_template_kwargs column.")
        elif opening:
            reply = reply.lstrip().removeprefix(self._open).lstrip("\n")
            return reply if has_thoughts else f"\n{self._close}\n\n{reply}"
        return reply

    def _hidden_thoughts(self, chat: Chat, where: str) -> tuple[str, Turn]:
        """The think block that the template would leave out of the last turn, and the rest."""
        turn = chat.turns[-1]
        more = dict(turn.more)
        if thoughts := more.pop(THOUGHTS, ""):
            block, answer = f"{self._open}\n{thoughts.strip()}\n{self._close}\n\n", turn.content
            probe = turn._replace(more=more | {THOUGHTS: MARK})
        elif inline := re.fullmatch(rf"(?s)(.*{self._close}\s*)(.*)", turn.content):
            block, answer = inline.groups()
            probe = turn._replace(content=f"{self._open}{MARK}{self._close}{answer}")
        else:
            return "", turn
        if MARK in self._form.render(chat.with_turns(QUESTION, probe), False, where):
            return "", turn
        cure = "Write them in its content, or give another template as tokenizer.chat_template."
        require(self._knows_thoughts, f"{where}: the chat template cannot show its thoughts. {cure}")
        return block, turn._replace(content=answer, more=more)

    def _unended(self, turn: Turn) -> Turn:
        """A reply without the ending that was typed after it."""
        if turn.role != "assistant" or not turn.content.rstrip().endswith(self._form.ending):
            return turn
        return turn._replace(content=turn.content.rstrip().removesuffix(self._form.ending))
