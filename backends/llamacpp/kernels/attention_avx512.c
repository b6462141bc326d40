#include "attention.c"
