import subprocess


def run_command(command, stdin_text=None):
    """Return the standard output of `command`, which must exit with status 0."""
    process = subprocess.run(command, input=stdin_text, capture_output=True, text=True, check=False)
    assert process.returncode == 0, (
        f"{command} {stdin_text or ''}\n{process.stdout}{process.stderr}"
    )
    return process.stdout
