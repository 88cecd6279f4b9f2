from unetcl.cli import main

main(prog_name="unetcl")
