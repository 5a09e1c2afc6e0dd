from thinwire_link.entropy.rates import Rates as Rates
