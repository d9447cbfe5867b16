from oomcheck.cli import main

main()
