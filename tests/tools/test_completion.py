import pytest

# Ctrl-T prints the line being edited, and empties it.
START_UP = {
    "bash": """
        eval "$(rschedule completion bash)"
        bind -x '"\\C-t": echo "<<$READLINE_LINE>>"; READLINE_LINE='
        """,
    "zsh": """
        autoload -Uz compinit; compinit -u -D
        eval "$(rschedule completion zsh)"
        show() { print -r -- "<<$BUFFER>>"; BUFFER= }
        zle -N show; bindkey -e; bindkey '^T' show
        """,
}
START_UP["zsh from fpath"] = START_UP["zsh"].replace('eval "$(rschedule completion zsh)"', "")

COMPLETIONS = [
    ("rschedule idle_", "rschedule idle_host_names"),
    ("rschedule --json release undr", "rschedule --json release undrain"),
    ("rschedule best --keep", "rschedule best --keep-idle-cpus"),
    ("rschedule --keep", "rschedule --keep-idle-cpus"),
    ("rschedule hosts --keep", "rschedule hosts --keep"),
    ("rschedule hosts best_or_none --keep", "rschedule hosts best_or_none --keep-idle-cpus"),
    ("rschedule hosts --no-a", "rschedule hosts --no-allow-reserved"),
    ("rhosts --so", "rhosts --sort"),
    ("rloads --k", "rloads --kill"),
    ("rschedule hostnames --format di", "rschedule hostnames --format distcc"),
    ("rschedule hostnames --format=di", "rschedule hostnames --format=distcc"),
    ("rschedule completion z", "rschedule completion zsh"),
    ("rschedule drain --wait --host si", "rschedule drain --wait --host sim7"),
    ("rschedule reserve --host si", "rschedule reserve --host sim7"),
    ("rschedule allow_class ve", "rschedule allow_class verilog"),
    ("rschedule --class verilog idle_", "rschedule --class verilog idle_host_names"),
    ("rschedule reserve --comment idle_", "rschedule reserve --comment idle_"),
    ("rschedule batch jobs.t", "rschedule batch jobs.txt"),
]


NEEDS_ZSH = pytest.mark.slow(needs="zsh")


@pytest.fixture(
    params=["bash", *(pytest.param(name, marks=NEEDS_ZSH) for name in ("zsh", "zsh from fpath"))]
)
def complete(request, farm, terminal, tmp_path):
    shell = request.param.split()[0]
    start_up = START_UP[request.param]
    if "fpath" in request.param:
        (tmp_path / "_rschedule").write_text(farm.run("completion", "zsh").stdout)
        start_up = f"fpath=({tmp_path} $fpath)\n{start_up}"
    (tmp_path / "jobs.txt").touch()
    (tmp_path / ".zshrc").write_text(f"cd {tmp_path}; PS1='ready> '\n{start_up}")
    options = ["--noprofile", "--rcfile", tmp_path / ".zshrc"] if shell == "bash" else ["-d"]
    session = terminal(shell, *options, "-i", HOME=str(tmp_path), ZDOTDIR=str(tmp_path))
    session.expect("ready> ")

    def complete(line):
        session.type(f"{line}\t\x14")
        return session.expect("<<(.*)>>").strip()

    return complete


def test_tab_completes_commands_options_and_values(complete, farm):
    farm.add_host("sim7", class_verilog=1)
    assert [complete(typed) for typed, _ in COMPLETIONS] == [line for _, line in COMPLETIONS]

    # Names come from the chooser that the line itself names.
    here = f"rschedule --dhost {farm.dhost} --host"
    assert complete(f"{here} si") == f"{here} sim7"
    assert complete("rschedule --dhost=, --host si") == "rschedule --dhost=, --host si"
