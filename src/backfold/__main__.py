from backfold.cli import main

main()
