"""Random, well-typed expressions and queries over one small table of awkward values."""

import re
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa

TABLE = pa.table(
    {
        "k": pa.array(range(8), pa.int32()),
        "i": pa.array([0, 1, -7, 399, None, 2, 2_000_000_000, 2], pa.int32()),
        "j": pa.array([3, 0, 2, -2, 1, None, 5, 2], pa.int32()),
        "b": [10, -3, 2**40, 0, 7, None, 1_625_115_773, 10],
        "d": [4.7, 2.5, -2.5, 0.0, None, 1e10, 0.000125, -0.5],
        "m": pa.array(
            [
                v and Decimal(v)
                for v in ("1.50", "-2.25", "0.00", None, "99.99", "2.50", "-0.05", "10.00")
            ],
            pa.decimal128(6, 2),
        ),
        "s": ["hello", "", "big sPOUT", None, "  a ", "a_b%c", "aaa", "\u00e9t\u00e9,x"],
        "n": ["12", "4.7", "-3", "1e2", " 7 ", "abc", None, "0x10"],
        "f": [True, False, None, True, False, True, None, False],
        "dt": [
            v and date.fromisoformat(v)
            for v in (
                "2020-07-09",
                "2020-02-29",
                "1999-12-31",
                None,
                "2021-01-31",
                "1970-01-01",
                "2021-01-03",
                "2020-07-01",
            )
        ],
        "ts": [
            v and datetime.fromisoformat(v)
            for v in (
                "2020-07-09 01:02:03",
                "2020-02-29 23:59:59",
                None,
                "2021-01-01 00:00:00",
                "1969-12-31 12:00:00",
                "2021-03-28 19:14:44",
                "2020-12-31 13:00:00",
                "2020-03-31 00:30:00",
            )
        ],
    }
)

# Each <kind> is filled with a leaf, or with another form of that kind.
LEAVES = {
    "int": "i; j; b; 0; 1; 2; 7; 100; (-3); CAST(NULL AS INT)",
    "small": "j; 0; 1; 2; 3; 7; (-1); (-3); (-9)",
    "real": "d; 2.5e0; 0.1e0",
    "exact": "m; 1.5; 0.25; 100.125",
    "text": "s; n; 'hello'; 'a'; 'l'; ''; ' x y '",
    "bool": "f; TRUE; FALSE",
    "date": "dt; DATE '2020-01-31'",
    "time": "ts; TIMESTAMP '2020-02-29 10:20:30'",
    "unit": "YEAR; QUARTER; MONTH; DAY; HOUR; MINUTE; SECOND; WEEK",
    "step": """INTERVAL '1' MONTH; INTERVAL '2' YEAR; INTERVAL '3' DAY; INTERVAL '25' HOUR;
        INTERVAL '1 02:03:04' DAY TO SECOND""",
    "op": "+; -; *; /",
    "compare": "=; <>; <; <=; >; >=; IS DISTINCT FROM; IS NOT DISTINCT FROM",
    "like": "'h%'; '%a%'; '_'; 'a_b%'; ''; '%'",
    "regex": r"'l+'; '(a)(x)?'; '(\\w)(\\w)'; '^(.)'; '(a|b)$'; '(?<=l)(.)'; '(,)'; '(a*)'",
    "order": "ASC; DESC; DESC NULLS LAST; ASC NULLS FIRST",
    "join": "JOIN; LEFT JOIN; RIGHT JOIN; FULL JOIN",
    "set": "UNION; UNION ALL; INTERSECT; EXCEPT; INTERSECT ALL; EXCEPT ALL",
}
_CHOICES = (
    "CASE WHEN <bool> THEN <{0}> ELSE <{0}> END; COALESCE(<{0}>, <{0}>); NULLIF(<{0}>, <{0}>)"
)
SHARED = {
    "number": "<int>; <real>; <exact>",
    "int": f"""(<int> + <int>); (<int> - <int>); (<int> * <int>); (- <int>); ABS(<int>);
        MOD(<int>, <int>);
        CAST(<number> AS INT); CAST(n AS BIGINT); CHAR_LENGTH(<text>); EXTRACT(<unit> FROM <time>);
        CASE <small> WHEN 1 THEN <int> WHEN 2 THEN <int> END; {_CHOICES.format("int")}""",
    "real": f"""(<real> <op> <number>); (<int> <op> <real>); POWER(<number>, <small>);
        SQRT(<number>);
        LN(<number>); LOG10(<number>); EXP(<small>); FLOOR(<real>); CEIL(<real>); ABS(<real>);
        ROUND(<real>, <places>); CAST(<number> AS DOUBLE); CAST(n AS DOUBLE);
        {_CHOICES.format("real")}""",
    "exact": f"""(<exact> <op> <exact>); (<exact> <op> <small>); FLOOR(<exact>); CEIL(<exact>);
        ROUND(<exact>, <places>); CAST(<number> AS DECIMAL(8,2)); CAST(n AS DECIMAL(5,1));
        MOD(<exact>, <exact>); {_CHOICES.format("exact")}""",
    "text": f"""(<text> || <text>); UPPER(<text>); LOWER(<text>); INITCAP(<text>); TRIM(<text>);
        SUBSTRING(<text>, <small>); SUBSTRING(<text>, <small>, <small>);
        TRIM(LEADING 'a' FROM <text>);
        REPLACE(<text>, 'l', <text>); {_CHOICES.format("text")}""",
    "bool": """(<bool> AND <bool>); (<bool> OR <bool>); (NOT <bool>); (<number> <compare> <number>);
        (<text> <compare> <text>); (<time> <compare> <date>); (<int> IS NULL); (<bool> IS NOT TRUE);
        (<bool> IS FALSE); (<number> BETWEEN <small> AND <number>); (<int> NOT IN (1, 2, <int>));
        (<text> LIKE <like>); (<text> NOT LIKE <like>); (<text> IN ('hello', <text>))""",
    "date": "CAST(<time> AS DATE); (<date> + INTERVAL '1' MONTH); (<date> - INTERVAL '1' YEAR)",
    "time": "CAST(<date> AS TIMESTAMP); (<time> + <step>); (<time> - <step>)",
    "query": """SELECT k, <int>, <text> FROM t WHERE <bool>;
        SELECT f, COUNT(*), COUNT(DISTINCT j), SUM(<small>), AVG(j), MIN(<text>), MAX(<real>)
        FROM t GROUP BY f;
        SELECT COUNT(s), SUM(m), AVG(m), AVG(d), STDDEV_POP(d), VAR_SAMP(d) FROM t WHERE <bool>;
        SELECT j + 1, SUM(k) FROM t GROUP BY j + 1 HAVING COUNT(*) <compare> 1;
        SELECT DISTINCT <bool>, f FROM t;
        SELECT k, j FROM t ORDER BY j <order>, k LIMIT 3;
        SELECT x.k, y.k FROM t x <join> t y ON x.i = y.j WHERE x.k <compare> 3 OR x.k IS NULL;
        SELECT <small> FROM t <set> SELECT j FROM t WHERE <bool>;
        SELECT k FROM t WHERE j NOT IN (SELECT i FROM t WHERE <bool>);
        SELECT k FROM t x WHERE EXISTS (SELECT 1 FROM t y WHERE y.j = x.i AND y.k <compare> 2);
        WITH q AS (SELECT k, <number> AS v FROM t) SELECT k, v FROM q WHERE v > 1;
        SELECT k, RANK() OVER (PARTITION BY f ORDER BY j <order>), SUM(j) OVER (ORDER BY k),
        LAG(j) OVER (ORDER BY k) FROM t""",
}
LEAVES["places"] = "0; 1; 2; -1"
OWN = {
    "storm": {
        "int": """(<int> / <int>); POSITION(<text> IN <text>); POSITION(<text> IN <text> FROM 2);
            {fn LOCATE(<text>, <text>)}; {fn QUARTER(<date>)};
            TIMESTAMPDIFF(<unit>, <time>, <time>);
            ARRAY[<int>, <int>][<small>]; CARDINALITY(ARRAY[<int>, 1]); EXTRACT(DOW FROM <date>)""",
        "text": """OVERLAY(<text> PLACING <text> FROM <small>); {fn CONCAT(<text>, <text>)};
            {fn INSERT(<text>, 2, <small>, <text>)}; CAST(<number> AS VARCHAR);
            CAST(<bool> AS VARCHAR);
            CAST(<time> AS VARCHAR); CAST(<text> AS VARCHAR(3));
            SUBSTRING(<text> FROM <small> FOR 2)""",
        "bool": """(<text> SIMILAR TO '[a-h]_l%'); (<text> SIMILAR TO '(a|b)+');
            (<text> LIKE 'a!_%' ESCAPE '!'); (<bool> IS UNKNOWN)""",
        "date": "FLOOR(<date> TO MONTH); CEIL(<date> TO MONTH); (<date> + <step>)",
        "time": """FLOOR(<time> TO <unit>); CEIL(<time> TO <unit>);
            TIMESTAMPADD(<unit>, <small>, <time>)""",
    },
    "hive": {
        "int": """(<int> % <int>); (<int> DIV <int>); pmod(<int>, <int>); instr(<text>, <text>);
            size(<list>);
            locate(<text>, <text>, <small>); datediff(<date>, <time>); unix_timestamp(<time>);
            year(<date>);
            unix_timestamp(CAST(<time> AS STRING));
            unix_timestamp(CAST(<date> AS STRING), 'yyyy-MM-dd');
            CAST(<bool> AS INT); greatest(<int>, <int>); round(<int>, <places>);
            map('a', 1, <text>, 2)['a']""",
        "real": """(<int> / <int>); (n + <number>); (<real> % <number>); log(<number>, <number>);
            sign(<real>)""",
        "text": """concat(<text>, <int>); concat_ws('-', <text>, <text>);
            concat_ws(<text>, <list>); if(<bool>, <text>, <int>);
            CAST(<number> AS STRING); CAST(<bool> AS STRING); CAST(<time> AS STRING);
            <list>[<small>];
            regexp_extract(<text>, <regex>); regexp_extract(<text>, <regex>, 0);
            regexp_replace(<text>, <regex>, '[$1]');
            from_unixtime(<int>); from_unixtime(b, 'dd/MMM/yy hh:mm a Z');
            date_format(<time>, 'EEE d.M.yyyy H:m:s.SSS');
            lpad(<text>, <small>, <text>); rpad(<text>, 7, 'xy'); reverse(<text>);
            repeat(<text>, <small>); rtrim(<text>);
            get_json_object(concat('{"a":[1,{"b":"', <text>, '"}]}'), <path>)""",
        "bool": r"""(<text> RLIKE <regex>); (n <compare> <number>); (<int> <=> <int>);
            (<text> LIKE 'a\\_%');
            array_contains(<list>, <text>); CAST(<text> AS BOOLEAN); CAST(<number> AS BOOLEAN)""",
        "date": """to_date(<time>); date_add(<date>, <small>); date_sub(<time>, 40);
            to_date(CAST(<time> AS STRING))""",
        "time": "(<date> + INTERVAL '3' DAY); CAST(CAST(<date> AS STRING) AS TIMESTAMP)",
        "list": """split(<text>, <regex>); split(<text>, ' '); split(<text>, '');
            array(<text>, <text>); sort_array(split(s, 'l'))""",
        "query": """SELECT k, x FROM t LATERAL VIEW OUTER explode(<list>) v AS x;
            SELECT f, size(collect_list(j)), concat_ws(',', sort_array(collect_set(<text>))),
            stddev(d) FROM t GROUP BY f""",
    },
}
LEAVES["path"] = "'$.a'; '$.a[0]'; '$.a[1].b'; '$.z'; '$.a[*].b'"
OWN["drill"] = {
    kind: f"{OWN['storm'].get(kind, '')}; {forms}" for kind, forms in OWN["hive"].items()
}
KINDS = ("int", "real", "exact", "text", "bool", "date", "time")


def sample(random, dialect, kind, depth):
    """`dialect` is a name. `depth` is how many forms may nest."""
    forms = f"{SHARED.get(kind, '')}; {OWN[dialect].get(kind, '')}"
    if kind in LEAVES and (depth <= 0 or forms == "; "):
        forms = LEAVES[kind]
    form = random.choice([form.strip() for form in forms.split(";") if form.strip()])
    below = depth - (kind != "number")
    return re.sub(
        r"<([a-z]+)>",
        lambda m: sample(random, dialect, m[1], below - (random.random() < 0.4)),
        form,
    )
