from paceline_lab.cli import main

main()
