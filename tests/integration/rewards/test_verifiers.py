"""The graders agree with a careful reader. A pair is an answer and then its truth."""

import random
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from freewheel.rewards.verifiers import exact_match, f1, same_maths, same_value

GRADERS = [exact_match, f1, same_value, same_maths]
STEPS = "She has 2 + 4 = <<2+4=6>>6 eggs.\n#### 6"

SAME = [
    ("0.00002", "2e-05"), ("300000000", "3e8"), (r"3 \times 10^{8}", "3e8"), ("3\u00d710\u2078", "3e8"),
    *((text, "58") for text in (r"\textbf{58}", "**58**", r"\(58\)", "$58$", "`58`", "58.", "fifty-eight")),
    ("The answer is 58.", "58"), ("**Answer:** 58", "58"), (r"So $\boxed{\text{58}}$.", "58"),
    (r"12\,\mathrm{cm}", "12"), ("12", r"12 \text{ cm}"), ("12 centimetres", "12cm"), ("**12** cm", "12"),
    ("45°", "45"), (r"45^\circ", "45 degrees"), ("\u22127", "-7"), ("$1,200", "1200"),
    (r"\$1{,}200", "1200"),
    ("-$5", "-5"), ("50%", "0.5"), (r"50\%", "50"), ("5 million", "5,000,000"), ("5万", "50000"),
    ("1½", "1.5"), (r"1\frac{1}{2}", "1.5"), (r"0.\overline{3}", "1/3"), ("0.333333", r"\frac13"),
    ("६", "6"), ("\u0663\u066b\u0665", "3.5"), ("\uff11\uff12", "12"), ("1,20,000", "120000"),
    (r"2{,}5", "2.5"),
    ("6", STEPS), (STEPS, "6"), ("6", r"Adding gives $\boxed{6}$."), ("<answer>6</answer>", "6"),
    ("1998", "1998.0"), ("2.7", "2.700000047683716"), ("0.30000000000000004", "0.3"), ("2.50", "2.5"),
    *((form.format(letter), letter) for letter in "ABEI" for form in ("{}.", "({})", "**{}**", "{})")),
    ("b", "B"), ("B", r"\text{(B)}"), ("Yes.", "yes"), ("evelyn", r"\text{Evelyn}"),
    ("São Paulo", unicodedata.normalize("NFD", "São Paulo")), ("STRASSE", "Straße"),
    ("istanbul", "İstanbul"),
    ("长江。", "长江"), ("서울", unicodedata.normalize("NFD", "서울")), ("दिन।", "दिन"), ("1998年", "1998"),
    ("the Hague", "Hague"), ("vitamin a", "Vitamin A"), ("O\u2212", "O-"),
    ("JRR Tolkien", "J. R. R. Tolkien"),
    ("May 18, 2018", "May 18 , 2018"), ("rock and roll", "Rock & Roll"), ("O\u2019Neill", "O'Neill"),
]  # fmt: skip
DIFFERENT = [
    (r"1.6\times10^{-19}", r"9.1\times10^{-31}"), ("0.0", "0.0000003"), ("0.0000003", "0.0"),
    ("6e4", "3e8"),
    (r"\frac{1}{2^{70}}", r"\frac{1}{2^{71}}"), ("listen", "silent"), ("on", "no"),
    ("dog", r"\text{god}"),
    *(
        (rf"5\text{{ {words}}}", "5")
        for words in ("million", "or more", "dozen", "Millionen", "thirds", "BC")
    ),
    *((text, "5") for text in ("5k", "5 M", "5x", "5万", "5 миллионов", "5!x", "-5", ".5", "<5", "5+", "5²")),
    ("12 cm", "12 m"), ("$5", "€5"), ("5 apples", "5 pears"), ("50%", "0.5%"), ("1990s", "1990"),
    ("10²", "102"), ("1 1/2", "11/2"), ("1, 2", "12"), ("3/4", "3-4"), ("0.33", "1/3"), ("2", STEPS),
    ("100000000000000000001", "100000000000000000000"), ("12345.6", "12345.64"),
    ("A, C", "C"), ("A and C", "C"), ("vitamin", "Vitamin A"), ("O", "O-"), ("O+", "O-"), ("<5", ">5"),
    ("C", "C#"), ("hepatitis vaccine", "hepatitis A vaccine"), ("Python 3.1", "Python 3.10"), ("", "A"),
    ("दान", "दिन"), ("กิน", "กัน"), ("கால்", "கல்"), ("দান", "দিন"), ("año", "ano"), ("はし", "ばし"),
    (r"\boxed{5} or \boxed{6}", "6"),
    (r"\boxed 5 or \boxed{6}", "6"), (r"\boxed 56", "5"), ("NET", ".NET"), ("5'", '5"'),
    ("5 mW", "5 MW"), ("5 Mb", "5 MB"), ("5 Mb/s", "5 MB/s"), ("a 5 mW laser", "a 5 MW laser"),
    *((f"5 {word}", "5") for word in ("wrong", "incorrect", "falsch", "perhaps", "is wrong", "k", "ω")),
    ("12个多", "12"), ("3个半小时", "3"), ("四川", "4"), ("一百二", "102"), ("1万2", "10002"),
    ("one hundred two hundred", "300"), ("five six", "11"), ("5 рублей", "$5"), ("5 часов", "5 min"),
    ("πότε", "ποτέ"), ("عَلَم", "عِلْم"),
]  # fmt: skip
SAME += [
    ("五十八", "58"), ("十八", "18"), ("一百零二", "102"), ("1万2000", "12000"), ("两千万", "2e7"),
    ("one hundred twenty", "120"), ("two thousand and five", "2005"), ("5千米", "5 km"),
    ("5 рублей", "5"), ("300 K", "300"), ("5 Ω", "5 ohms"), ("5 Ω", "5"), ("5 mW", "5"), ("5 KG", "5 kg"),
    ("5 часов", "5 h"), ("3 Stunden", "3"), ("5 %", "5"), ("5\u2033", '5"'),
    (r"\boxed 5", "5"), (r"So $\boxed 12$ it is.", "12"), (r"\boxed{5} ... \boxed{5.0}", "5"),
    ("ΑΘΗΝΑ", "Αθήνα"), ("مُحَمَّد", "محمد"), ("שָׁלוֹם", "שלום"), ("x / y", "x/y"),
]  # fmt: skip
FORMULAS = [
    ("-x", "x"), ("x/y", "xy"), ("a*b", "a/b"), ("f'(x)", "f(x)"), ("x", "x'"), ("[1,2]", "(1,2)"),
    ("x-y", "xy"), ("n!", "n"), ("sin(x)/x", "sin(x)*x"), ("(a+b)*c", "a+b*c"), ("|x|", "x"),
]  # fmt: skip


@pytest.mark.parametrize("grader", [exact_match, f1, same_value])
def test_each_mark_of_a_formula_counts(grader):
    assert [pair for pair in FORMULAS if 1 in (grader(*pair), grader(*reversed(pair)))] == []
    assert exact_match("B52", "B-52") == exact_match("Jay Z", "Jay-Z") == exact_match("No!", "no") == 1


@pytest.mark.parametrize("grader", [same_value, same_maths])
def test_a_plural_or_a_measure_word_shows_what_is_counted(grader):
    answers = ["12个苹果", "十二本书", "12 red apples", "12 people", "12 manzanas"]
    assert [answer for answer in answers if grader(answer, "12") != 1] == []


@pytest.mark.parametrize("grader", GRADERS)
def test_what_a_reader_calls_the_same_scores_1(grader):
    assert [pair for pair in SAME if grader(*pair) != 1] == []


@pytest.mark.parametrize("grader", [exact_match, same_value, same_maths])
def test_what_a_reader_calls_different_scores_0(grader):
    assert [pair for pair in DIFFERENT if grader(*pair) != 0] == []


def test_expressions():
    same = [
        ("2√2", r"\sqrt{8}"), ("sqrt(2)/2", r"\frac{1}{\sqrt2}"), ("pi/2", r"\frac{\pi}{2}"),
        ("3.1416", r"\pi"),
        ("x² + 2x + 1", "(x+1)^2"), ("x**2/2", "0.5x^2"), ("yx", "xy"), ("2^(n-1)", r"\frac{2^n}{2}"),
        (r"2\pi \text{ cm}^2", r"2\pi"), ("12 apples", "12"), ("x = 5", "5"), ("6 * 7 = 42", "42"),
        ("2x + 1", "y = 2x + 1"), ("y = 1 + 2x", "y = 2x + 1"), ("2 or 1", "1, 2"), ("2m", "2 m"),
        ("(0.333333, 1)", r"\left(\frac13, 1\right)"), ("(-∞, 2]", r"(-\infty, 2]"),
        ("x ≤ 2", r"2 \ge x"),
        (r"\frac{1}{2^{70}}", "2^{-70}"), ("1024", "2^{10}"), ("0", r"\sin \pi"), ("-1", r"\cos(\pi)"),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
    ]  # fmt: skip
    different = [
        ("10^{-20} x", r"2 \cdot 10^{-20} x"), ("(0.0000001, 1)", "(0.0000002, 1)"),
        ("2^{-5000}", "2^{-5001}"),
        (r"\sqrt{2} \cdot 10^{-30}", r"\sqrt{3} \cdot 10^{-30}"), ("2^{200} + 1", "2^{200}"),
        ("0", "2^{-5000}"),
        ("3.14", r"\pi"), ("y = 5", "x = 5"), ("x = 4 or x = 5", "5"), ("2x = 5", "5"),
        ("2 + 3", "x = 5"),
        (r"2\pi \text{ million}", r"2\pi"), (r"2\pi \text{ cm}", r"2\pi \text{ m}"), ("2m", "2"),
        ("2", "2h"),
        ("(2, 1)", "(1, 2)"), ("[1, 2)", "[1, 2]"), ("0 pairs", "0 is the only value"), ("1.2", "1,2"),
    ]  # fmt: skip
    assert [pair for pair in same if same_maths(*pair) != 1] == []
    assert [pair for pair in different if same_maths(*pair) != 0] == []


def test_bases_repeated_roots_and_letters_that_are_no_articles():
    assert same_maths("1011_{2}", "1011_2") == same_maths("2, 1, 1", "1,1,2") == 1
    assert same_maths("1011_2", "1011_3") == same_maths("1, 1, 2", "1, 2, 2") == 0
    assert (
        same_maths("12", r"12^{\mathrm{th}}")
        == same_maths("Option C", "C")
        == same_maths("about 5", "5")
        == 1
    )
    pairs = [("A*", "A"), ("A minor", "minor"), ("type O- blood", "type O blood")]
    assert [pair for pair in pairs if exact_match(*pair)] == []


def test_names_that_look_like_numbers_are_text():
    pairs = [("12", "12 Monkeys"), ("7", "007"), ("2/2", "4/4"), ("300", "300 BC"), ("4", "4 July")]
    assert [pair for pair in pairs if exact_match(*pair)] == []
    assert same_value("7", "7 Eleven") == same_value("1245", "(1,245)") == same_value("1245", "1245-") == 0
    assert same_value("-1245", "(1,245)") == same_value("-1245", "1245-") == 1
    assert same_value("2.5", "2,5") == same_value("1234.56", "1.234,56") == 1


def notations(number):
    digits, _, power = f"{number:e}".partition("e")
    power = int(power)
    raised = str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    numerator, denominator = number.as_integer_ratio()
    grouped = f"{number:,f}"
    return [
        f"{number:f}", f"{number:e}", f"{number:E}", repr(float(number)),
        f"{number:f}".replace("-", "\u2212"),
        *(grouped.replace(",", gap) for gap in (",", "{,}", r"\,", r",\!", "\u202f", "_")),
        rf"{digits} \times 10^{{{power}}}", f"{digits}\u00d710{raised}", f"{digits}*10**{power}",
        rf"\frac{{{numerator}}}{{{denominator}}}",
        f"{number:f}".translate(str.maketrans("0123456789", "०१२३४५६७८९")),
    ]  # fmt: skip


@pytest.mark.parametrize("grader", [exact_match, same_value, same_maths])
def test_a_number_equals_itself_in_any_notation_and_never_its_double(grader):
    rng = random.Random(0)
    wrappers = ["{}", "{}.", "**{}**", "${}$", r"\({}\)", r"So \boxed{{{}}}", r"\text{{{}}}", "{} kg"]
    for power in range(-39, 40, 3):
        size = rng.randrange(1, 10 ** rng.randint(1, 6))
        number = Decimal(rng.choice([size, -size])).scaleb(power)
        for form in notations(number):
            answer = rng.choice(wrappers).format(form)
            truth = rng.choice(notations(number))
            double = rng.choice(notations(2 * number))
            assert grader(answer, truth) == 1, (answer, truth)
            assert grader(answer, double) == grader(double, form) == 0, (answer, double)


def test_no_text_makes_a_grader_raise():
    rng = random.Random(0)
    pieces = [
        *"019.,-+/ {}()$%*^=eA\\\n\0é五²½\ud800",
        r"\frac",
        r"\text{",
        r"\boxed{",
        "####",
        "e999",
        " million",
    ]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(400)]
    texts += ["9" * 5000, "0." + "9" * 990, "{" * 3000, r"\boxed{" * 3000, "." * 3000, "(" * 400, "1 " * 3000]
    for text in texts:
        for grader in GRADERS:
            assert 0 <= grader(text, "12.5") <= 1
        assert exact_match("12.5", text) in (0, 1)


def test_an_expression_that_never_ends_scores_0_on_any_thread():
    started = time.process_time()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(same_maths, "9^{9^{9^{9}}} - x", "x + 1").result(timeout=200) == 0
        assert pool.submit(same_maths, "2 + x - 1", "x + 1").result(timeout=200) == 1
    assert time.process_time() - started < 1  # nothing of it ran here, where it could not be stopped


def test_f1_finds_words_in_scripts_without_spaces():
    assert f1("中国的长江", "长江") == pytest.approx(0.5)
    assert f1("กรุงเทพเป็นเมืองหลวง", "กรุงเทพ") > 0
    assert f1("दान", "दिन") == f1("黄河", "长江") == 0


def test_a_word_that_changes_a_number_is_not_what_it_counts():
    for word in ("theta", "alpha", "xyz", "negative", "juta", "tysięcy"):
        assert same_maths(f"2 {word}", "2") == same_value(f"2 {word}", "2") == 0, word


@pytest.mark.parametrize("grader", [exact_match, same_value, same_maths])
def test_points_between_thousands_and_units_in_other_scripts(grader):
    assert grader("1.000.000", "1000000") == grader("5 км", "5") == grader("3 \u00b5m", "3") == 1
    assert grader("1.000", "1000") == grader("5 км", "5 m") == grader("3 \u00b5m", "3 mm") == 0
