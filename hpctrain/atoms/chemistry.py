"""The elements' symbols, and the units that structure files come in."""

_TABLE = """X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge
As Se Br Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy
Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm
Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og"""

SYMBOLS = _TABLE.split()  # by atomic number
NUMBERS = {symbol.lower(): number for number, symbol in enumerate(SYMBOLS) if number}

# By CODATA 2018.
IN_ELECTRONVOLTS = {
    "eV": 1.0,
    "hartree": 27.211386245988,
    "kcal/mol": 0.04336410424180094,
    "kJ/mol": 0.010364269656262174,
}
IN_ANGSTROMS = {"angstrom": 1.0, "bohr": 0.529177210903, "nm": 10.0}

# The places of xx, yy, zz, yz, xz and xy in a flattened 3 by 3 matrix: ASE's order for a stress.
VOIGT = [0, 4, 8, 5, 2, 1]
