from ringfold.cli import main

main()
