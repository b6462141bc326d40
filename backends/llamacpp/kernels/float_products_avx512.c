#include "float_products.h"
