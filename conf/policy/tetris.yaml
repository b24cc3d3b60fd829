name: tetris
