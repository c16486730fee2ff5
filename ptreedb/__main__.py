from ptreedb.cli import main

main()
