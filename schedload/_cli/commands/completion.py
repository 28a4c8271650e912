"""`rschedule completion`: scripts for bash and zsh, from the same tables that the parser reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from shlex import join, quote

from schedload._cli.call import Call
from schedload._cli.commands import every_command, options_of
from schedload._cli.options import GENERAL
from schedload._model import keywords
from schedload._model.options import Option, flag

COMMANDS = every_command()
OPTIONS = options_of(COMMANDS)

# Where the values that can follow a word come from, by its metavar.
_SOURCES = {"HOST": "hosts", "CLASS": "classes", "FILE": "files", "DIR": "files"}

# Both shells run this over the words before the cursor. It leaves what the next word is in
# `expected`, the commands named so far in `chain`, and the way to the chooser in `reach`.
_READ_WORDS = """\
  local word last= expected= chain=() reach=()
  case ${{typed[@]:0:1}} in *rhosts) chain=(hosts) ;; *rloads) chain=(loads) ;; esac
  for word in "${{typed[@]:1}}"; do
    if [[ $last == --* && -n $expected && ( $last != --wait || $word != --* ) ]]; then
      case $last in --dhost|--port|--config) reach+=("$last=$word") ;; esac
      last= expected=
      continue
    fi
    last=${{word//_/-}} expected=
    case $last in
      --) expected=job; break ;;
      --dhost=*|--port=*|--config=*) reach+=("$word") ;;
{expectations}
    esac
    case $last in {commands}) chain+=("${{word//-/_}}") ;; esac
  done
  local values=
  case $expected in
    hosts) values=$(rschedule "${{reach[@]}}" hostnames 2>/dev/null) ;;
    classes)
      values=$(rschedule "${{reach[@]}}" classes 2>/dev/null | head -n 1)
      values=${{values#HOST}} ;;
    choice:*) values=${{expected#choice:}} ;;
  esac"""

_BASH = """\
_rschedule() {{
  local typed current=$2
  # Not COMP_WORDS, which is also split at the colon of host:port.
  read -ra typed <<< "${{COMP_LINE:0:COMP_POINT-${{#current}}}}"
  [[ ${{typed[-1]}} == --*= ]] && typed[-1]=${{typed[-1]%=}}
{read_words}
  case $expected in
    files|job) compopt -o default; COMPREPLY=(); return ;;
    "")
      if [[ $current == -* ]]; then
        values={general}
        for word in "${{chain[@]:-any}}"; do
          case $word in
{options}
          esac
        done
      else
        values={commands}
      fi ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$values" -- "$current")
}}
complete -F _rschedule rschedule rhosts rloads"""

_ZSH = """\
#compdef rschedule rhosts rloads
_rschedule() {{
  local typed=("${{(@Q)words[1,CURRENT-1]}}") offered=()
  compset -P '--[^=]#=' && typed+=("${{IPREFIX%=}}")
{read_words}
  case $expected in
    files) _files ;;
    job) _default ;;
    "")
      if [[ $PREFIX == -* ]]; then
        offered=({general})
        for word in "${{chain[@]:-any}}"; do
          case $word in
{options}
          esac
        done
        offered=("${{(@u)offered}}")
        _describe option offered
      else
        offered=({commands})
        _describe command offered
      fi ;;
    *) compadd -- ${{=values}} ;;
  esac
}}
compdef _rschedule rschedule rhosts rloads
# From a file on fpath, the first completion has only now defined the function.
[[ ${{funcstack[1]}} != _rschedule ]] || _rschedule "$@\""""


def _expected_after(metavar: str, parse: keywords.Parser | None) -> str:
    if isinstance(parse, keywords.Choice):
        return "choice:" + " ".join(parse.choices)
    return _SOURCES.get(metavar, "text")


def _read_words() -> str:
    takers: dict[str, list[str]] = defaultdict(list)
    for name, option in OPTIONS.items():
        if option.metavar and not option.metavar.startswith("["):
            kind = "text" if name == "dhost" else _expected_after(option.metavar, option.parse)
            takers[kind].append(flag(name))
    for name, command in COMMANDS.items():
        if command.argument and not command.argument.startswith("--"):
            kind = _expected_after(command.argument, command.parse)
            takers[kind].append(name.replace("_", "-"))
    return _READ_WORDS.format(
        expectations="\n".join(
            f"      {'|'.join(words)}) expected={quote(kind)} ;;" for kind, words in takers.items()
        ),
        commands="|".join(name.replace("_", "-") for name in COMMANDS),
    )


def _flags(options: Mapping[str, Option]) -> dict[str, str]:
    flags = {flag(name): option.help for name, option in options.items()}
    if "allow_reserved" in options:
        flags["--no-allow-reserved"] = "leave out reserved hosts"
    return flags


def _flags_by_command() -> Iterable[tuple[str, dict[str, str]]]:
    """Commands with the same options share a case. `any` is for a line with no command yet."""
    sharing: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, command in COMMANDS.items():
        sharing[tuple(command.options)].append(name)
    for names in sharing.values():
        yield "|".join(names), _flags(COMMANDS[names[0]].options)
    yield "any", _flags(OPTIONS)


def _for_bash(meanings: Mapping[str, str]) -> str:
    return quote(" " + " ".join(meanings))


def _for_zsh(meanings: Mapping[str, str]) -> str:
    return join(f"{word}:{meaning}" for word, meaning in meanings.items())


# For each shell: its script, how that adds to the words on offer, and how it writes them.
_SHELLS = {"bash": (_BASH, "values+={}", _for_bash), "zsh": (_ZSH, "offered+=({})", _for_zsh)}


def completion(call: Call) -> None:
    script, addition, written = _SHELLS[call.argument]
    options = "\n".join(
        f"            {names}) {addition.format(written(flags))} ;;"
        for names, flags in _flags_by_command()
    )
    general = written(_flags(GENERAL))
    commands = written({name: command.summary for name, command in COMMANDS.items()})
    print(
        script.format(read_words=_read_words(), general=general, options=options, commands=commands)
    )
