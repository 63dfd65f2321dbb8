# shellcheck shell=bash
# Sourced by the other scripts. Moves to the project's root, installs the project with its development tools into a
# virtual environment unless that is done already, and puts the environment first on PATH.
#
#   KBAND_VENV    the environment's folder (default: .venv in the project's root, or in the user's cache if that has a space)
#   KBAND_TORCH   a requirement for torch, such as "torch==2.11.*" (default: the newest that installs)

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

venv="${KBAND_VENV:-.venv}"
if [[ "$venv" != /* && "$PWD" == *[[:space:]]* ]]; then
    # Inductor cannot link its CPU code against a torch whose path has a space in it.
    venv="${XDG_CACHE_HOME:-$HOME/.cache}/torch_kband-venvs/$(cksum <<<"$PWD" | cut -d' ' -f1)/$venv"
fi
[[ "$venv" == /* ]] || venv="$PWD/$venv"
torch_requirement="${KBAND_TORCH:-torch}"
# The folder is part of the stamp because an editable install points at it.
stamp="$PWD $torch_requirement $(cksum <pyproject.toml)"

if [[ "$(cat "$venv/kband-installed" 2>/dev/null)" != "$stamp" ]]; then
    echo "Installing into $venv. The first time, torch is a download of several gigabytes." >&2
    if [[ ! -x "$venv/bin/pip" ]] && ! python3 -m venv "$venv"; then
        echo "Could not make a virtual environment. This needs Python 3.10 or newer with its venv module." >&2
        exit 1
    fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
    requirements=(--editable ".[dev]" "$torch_requirement")
    # uv is much faster, but only pip reads pip's settings, such as a mirror.
    "$venv/bin/python" -m uv pip install --compile-bytecode --python "$venv/bin/python" "${requirements[@]}" ||
        "$venv/bin/python" -m pip install "${requirements[@]}"
    echo "$stamp" >"$venv/kband-installed"
fi

export PATH="$venv/bin:$PATH"
