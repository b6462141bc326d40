#include "recurrent.c"
