from allrail.cli import main

main(prog_name="allrail")
